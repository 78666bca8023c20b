"""The stream of groups that training consumes."""
