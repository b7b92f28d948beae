"""What the networks achieve, and what routing is worth. Each public module is one command."""
