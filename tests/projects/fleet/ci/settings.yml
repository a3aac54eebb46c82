coverage: {}
