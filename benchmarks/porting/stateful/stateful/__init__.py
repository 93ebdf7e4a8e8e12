"""Each node keeps a bias of its own in context.state, and shares only the slope."""
