from clio_ml.tables.execution import connected

__all__ = ["connected"]
