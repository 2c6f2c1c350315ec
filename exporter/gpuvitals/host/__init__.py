"""What the node's kernel says about its hardware."""
