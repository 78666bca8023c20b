"""Starting or joining Ray, placing actors on it, and the cluster that they make."""
