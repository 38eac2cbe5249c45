"""Sharing one machine: tenants, their stored objects, the memory ledger, jobs and fair turns."""
