"""The thin client of clio-ml. Importing it does not import grpc; connecting does."""

from clio_client.client import Job, KMeansClient
from clio_client.contract.backend import Dataset, JobInfo, ModelInfo, Status
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import Event, KMeansResult, Model, Prediction
from clio_client.errors import ClioError, ClioWarning

__all__ = [
    "ClioError",
    "ClioWarning",
    "Dataset",
    "Event",
    "Job",
    "JobInfo",
    "KMeansClient",
    "KMeansParams",
    "KMeansResult",
    "Model",
    "ModelInfo",
    "Prediction",
    "Status",
]
