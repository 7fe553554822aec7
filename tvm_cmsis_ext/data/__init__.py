"""What a model is fed and judged by: samples and their labels, as users save them."""
