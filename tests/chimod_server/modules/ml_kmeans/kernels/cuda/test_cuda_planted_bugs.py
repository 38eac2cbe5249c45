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
SLICES, NARROW = trials.slices_of_centroids_are_merged, trials.narrow_rows_get_two_halves
STOPS = trials.iterations_stop_where_the_host_would

# A text in the kernels, what it becomes (BUG is true when the bug is on), and the trial that catches it.
KERNEL_BUGS = {
    "no barrier between stages": (
        "__syncthreads();  // this stage",
        "if (!BUG) __syncthreads(); //",
        RECHECKS,
    ),
    "barrier in a branch": (
        "__syncthreads();  // the sums are whole",
        "if (!BUG || threadIdx.x < 64) __syncthreads();",
        TIES,
    ),
    "copies not awaited": (
        "await_stage() {\n  finish_older_copies();",
        "await_stage() { if (!BUG) finish_older_copies();",
        RECHECKS,
    ),
    "wide rows not fetched again": ("chunks <= STAGES;", "chunks <= STAGES + BUG;", RECHECKS),
    "fragments swapped": ("a[strip], b + 2", "a[strip], b + (BUG ? 0 : 2)", RECHECKS),
    "read past a list": (
        "min(item.start + line, length - 1)",
        "BUG ? item.start + line : min(item.start + line, length - 1)",
        TIES,
    ),
    "second least missed across groups": (
        "nearest.second = fminf(nearest.second, groups",
        "if (!BUG) nearest.second = fminf(nearest.second, groups",
        trials.close_pairs_are_seen_wherever_they_lie,
    ),
    "a slice not merged": (
        "part < items.slices * work.room",
        "part < (BUG ? 1 : items.slices) * work.room",
        SLICES,
    ),
    "low halves swapped": ("frame.scale, 2, lane", "frame.scale, 2 - BUG, lane", NARROW),
    "carry lost": ("+ (before + low < low)", "+ (!BUG && before + low < low)", SUMS),
    "slab sent to the wrong columns": (
        "rows.dims + first + at % width",
        "rows.dims + !BUG * first + at % width",
        SUMS,
    ),
    "empty cluster overlooked": (
        "(iteration.filled && *report",
        "(!BUG && iteration.filled && *report",
        STOPS,
    ),
    "small shift overlooked": (
        "ANY_ORDER > iteration.shift",
        "ANY_ORDER > (BUG ? -1 : iteration.shift)",
        STOPS,
    ),
    "means not normalized": ("= iteration.unit ?", "= !BUG && iteration.unit ?", STOPS),
    "cut one place too soon": (
        "place < ranking.top; place++) last",
        "place + BUG < ranking.top; place++) last",
        trials.nearest_centroids_come_in_order,
    ),
    "open row not sent": ("marks.open[row] = !", "marks.open[row] = !(BUG && row % 2) && !", PAGES),
    "bound halved": ("* (1 + 2 * frame.accumulation)", "* (BUG ? 0.7 : 1 + 2 * frame.accumulation)", BOUND),
    "bound far too wide": ("+ 2 * bound", "+ (BUG ? 40 : 2) * bound", RECHECKS),
    "tie rule flipped": ("whose < label", "(BUG ? whose > label : whose < label)", TIES),
    "full shortlist trusted": ("found > CANDIDATES;", "found > (BUG ? 999 : CANDIDATES);", TIES),
    "others' shifts ignored": ("- largest(report, SHIFT)", "- !BUG * largest(report, SHIFT)", SKIPS),
    "own shift ignored": ("+ centroids.shifts[", "+ !BUG * centroids.shifts[", SKIPS),
    "nothing skipped": ("if (!(lower > 0))", "if (BUG || !(lower > 0))", SKIPS),
    "moved rows not subtracted": ("if (from) add", "if (!BUG && from) add", SUMS),
    "lowest limb dropped": ("limb >= 0 &&", "limb >= BUG &&", SUMS),
    "doubtful mean trusted": ("double doubt = size ?", "double doubt = !BUG && size ?", SUMS),
    "objective loses a digit": ("first + 2 : 0;", "first + 2 - BUG : 0;", SUMS),
    "draw one row early": ("running <= target", "running + BUG <= target", None),
    "tensor cores too coarse": (
        "] = products.at(r, i);",
        "] = products.at(r, i) * (BUG ? 1.00003f : 1);",
        None,
    ),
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
