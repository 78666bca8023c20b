"""One job: its checked config, then its plan, then the parts that the loop runs over."""
