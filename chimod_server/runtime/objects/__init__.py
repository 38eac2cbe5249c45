"""What tenants store: datasets and models, their uploads, and the account of memory."""
