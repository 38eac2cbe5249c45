"""The gRPC server. A handler only decodes, calls the runtime and encodes."""
