"""What an experiment's row says: the checks of its data, and its verdict."""
