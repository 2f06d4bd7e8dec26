model: untrained
sequences: 8
tokens: 64
every: 2
networks: [language, classifier]
