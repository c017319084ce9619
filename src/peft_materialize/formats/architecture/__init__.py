"""All that we ask transformers about a model: its names, its ties and the weights that it needs."""
