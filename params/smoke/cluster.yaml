blocks: [2, 8]
