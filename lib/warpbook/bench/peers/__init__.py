"""For each notebook: the other libraries that it times, and its data and oracles."""
