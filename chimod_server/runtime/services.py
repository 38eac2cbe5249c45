"""All the parts of a runtime. `Runtime` makes them, and makes them again in a forked child."""

from chimod_server.devices.cuda import Gpu
from chimod_server.runtime.jobs.fits import Fits
from chimod_server.runtime.jobs.services import JobServices
from chimod_server.runtime.tenants import Tenants


class Services(JobServices):
    gpu: Gpu
    tenants: Tenants
    fits: Fits
