"""Arrays, records and errors to and from protobuf. Nothing here does I/O."""
