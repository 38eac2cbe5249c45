"""The thin client of clio-ml. Importing it does not import grpc; connecting does."""

from clio_client.client import Job, KMeansClient
from clio_client.contract.backend import Dataset, JobInfo, ModelInfo, Status
from clio_client.contract.balanced import BalancedParams
from clio_client.contract.bisecting import BisectingParams, BisectingResult
from clio_client.contract.kmedoids import KMedoidsParams, KMedoidsResult
from clio_client.contract.params import KMeansParams
from clio_client.contract.partial_fit import PartialFitParams
from clio_client.contract.results import MAIN_STAGE, Event, KMeansResult, Model, Prediction
from clio_client.contract.silhouette import SilhouetteParams, SilhouetteResult
from clio_client.contract.soft import FuzzyParams, FuzzyResult, GaussianMixtureParams, GaussianMixtureResult
from clio_client.errors import ClioError, ClioWarning
lazy from clio_client.aio import AsyncKMeansClient  # asyncio is slow to import

__all__ = [
    "MAIN_STAGE",
    "AsyncKMeansClient",
    "BalancedParams",
    "BisectingParams",
    "BisectingResult",
    "ClioError",
    "ClioWarning",
    "Dataset",
    "Event",
    "FuzzyParams",
    "FuzzyResult",
    "GaussianMixtureParams",
    "GaussianMixtureResult",
    "Job",
    "JobInfo",
    "KMeansClient",
    "KMeansParams",
    "KMeansResult",
    "KMedoidsParams",
    "KMedoidsResult",
    "Model",
    "ModelInfo",
    "PartialFitParams",
    "Prediction",
    "SilhouetteParams",
    "SilhouetteResult",
    "Status",
]
