"""The Backend protocol over gRPC."""
