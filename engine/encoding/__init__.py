"""What texts and images share: a model's folder, and the way from a caller's input to tensors."""
