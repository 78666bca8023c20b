"""Programs that run within the sandbox. They are sent there compiled, and can import only each other.

Each call pays for their imports, so they do without `re`, `json`, `typing` and the like, which would double its time.
"""
