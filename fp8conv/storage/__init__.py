"""Where bytes come from and go: local folders, object storage and the Hub."""
