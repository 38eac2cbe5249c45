"""The trials can fail: each of these bugs is caught. All share one build, which switches between them."""

import pytest

from chimod_server.devices.cuda import Gpu
from chimod_server.devices.cuda.driver import Driver
from chimod_server.devices.cuda.transfers import Stream
from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.passes.device_rows import DeviceRows
from clio_client.errors import DeviceError
from tests.chimod_server.modules.ml_kmeans.kernels.cuda import trials

RECHECKS, BOUND = trials.few_rows_are_rechecked, trials.the_bound_is_needed_in_full
SKIPS, TIES = trials.settled_rows_are_skipped, trials.the_lowest_label_wins_a_tie
SUMS, PAGES = trials.sums_and_means_are_exact, trials.pages_stream_past_the_cache

# A text in the kernels, what it becomes (BUG is true when the bug is on), and the trial that catches it.
KERNEL_BUGS = {
    "no barrier between stages": (
        "__syncthreads();  // this stage",
        "if (!BUG) __syncthreads(); //",
        RECHECKS,
    ),
    "no barrier between batches": ("__syncthreads();  // the last", "if (!BUG) __syncthreads(); //", BOUND),
    "barrier in a branch": (
        "__syncthreads();  // every",
        "if (!BUG || threadIdx.x < 64) __syncthreads(); //",
        TIES,
    ),
    "copies not awaited": ("  finish_copies();", "if (!BUG) finish_copies();", RECHECKS),
    "wide rows not fetched again": ("chunks <= 2", "chunks <= (BUG ? 4 : 2)", RECHECKS),
    "fragments swapped": ("a[strip], b + 2", "a[strip], b + (BUG ? 0 : 2)", RECHECKS),
    "read past a list": (
        "min(start + slot, length - 1)",
        "BUG ? start + slot : min(start + slot, length - 1)",
        TIES,
    ),
    "bound halved": ("* (1 + 2 * frame.accumulation)", "* (BUG ? 0.7 : 1 + 2 * frame.accumulation)", BOUND),
    "bound far too wide": ("+ 2 * bound", "+ (BUG ? 40 : 2) * bound", RECHECKS),
    "tie rule flipped": ("whose < label", "(BUG ? whose > label : whose < label)", TIES),
    "full shortlist trusted": ("> CANDIDATES) {", "> (BUG ? 999 : CANDIDATES)) {", TIES),
    "others' shifts ignored": ("- largest_shift", "- (BUG ? 0 : largest_shift)", SKIPS),
    "own shift ignored": ("+ centroids.shifts[", "+ !BUG * centroids.shifts[", SKIPS),
    "nothing skipped": ("if (lower > 0)", "if (!BUG && lower > 0)", SKIPS),
    "moved rows not subtracted": ("if (from) atomicAdd", "if (!BUG && from) atomicAdd", SUMS),
    "lowest limb dropped": ("limb >= 0 &&", "limb >= BUG &&", SUMS),
    "doubtful mean trusted": ("double doubt = size ?", "double doubt = !BUG && size ?", SUMS),
    "objective loses a digit": ("first + 2 : 0;", "first + 2 - BUG : 0;", SUMS),
    "draw one row early": ("running <= target", "running + BUG <= target", None),
    "tensor cores too coarse": ("sums[0] = c[0],", "sums[0] = c[0] * (BUG ? 1.00002f : 1),", None),
    "distances fused": ("return total + (a", "return BUG ? fma(a - b, a - b, total) : total + (a", None),
}
EDITS = [
    (old, new.replace("BUG", f"(machine::bug == {number})"))
    for number, (old, new, _) in enumerate(KERNEL_BUGS.values(), 1)
]


def open_gpu(memory=None):
    return Gpu("cuda", memory)


def probe(_):
    Gpu("cuda", None, [MODULE().probe]).start()


def test_the_build_is_right_with_no_bug_on(emulate):
    emulate(EDITS)
    for trial in {trial or probe for _, _, trial in KERNEL_BUGS.values()}:
        trial(open_gpu)


@pytest.mark.parametrize("name", KERNEL_BUGS)
def test_kernel_bug_is_caught(emulate, name):
    emulate(EDITS).bug = 1 + list(KERNEL_BUGS).index(name)
    with pytest.raises((AssertionError, DeviceError)):
        (KERNEL_BUGS[name][2] or probe)(open_gpu)


def without_waits(stream):
    def plant(patch):
        follow, start = Stream.follow, DeviceRows.__init__

        def starting(self, shard, card):
            patch.setattr(
                Stream, "follow", lambda me, event: me is getattr(card, stream) or follow(me, event)
            )
            start(self, shard, card)

        patch.setattr(DeviceRows, "__init__", starting)

    return plant


HOST_BUGS = {
    "pinned buffer refilled too soon": lambda patch: patch.setattr(Driver, "wait", lambda *_: None),
    "kernels do not wait for their rows": without_waits("compute"),
    "frame refilled while it is read": without_waits("copies"),
}


@pytest.mark.parametrize("name", HOST_BUGS)
def test_host_bug_is_caught(emulate, monkeypatch, name):
    emulate(quick_copies=name.startswith("frame"))
    PAGES(open_gpu)
    HOST_BUGS[name](monkeypatch)
    with pytest.raises((AssertionError, DeviceError)):
        PAGES(open_gpu)
