from clio_ml.tables.input import open_input as intake_of

__all__ = ["intake_of"]
