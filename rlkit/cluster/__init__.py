"""The back ends behind the `Cluster` protocol."""
