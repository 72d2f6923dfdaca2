"""What the layers and optimisers of every framework share."""
