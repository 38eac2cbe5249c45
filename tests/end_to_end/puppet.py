"""The toy module, for a server in another process: a fit's `tag` says how each step behaves."""

import time

from tests.chimod_server.runtime.toy import Toy


class Puppet(Toy):
    def create(self):
        super().create()
        self.on_step = self.act

    def act(self, tag, resources):
        if tag == "slow":
            time.sleep(0.01)
        if tag == "crash":
            raise RuntimeError("a secret")
        if tag == "fault":
            resources.device.usable.__self__._on_fault("an illegal address")
