"""What the client and the runtime both speak: params, results, row blocks and the Backend protocol."""
