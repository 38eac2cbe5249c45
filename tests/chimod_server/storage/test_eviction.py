from chimod_server.storage.eviction import Pool, Prefix


def scanned(pool, share, pages, busy=False):
    """A dataset of ten-byte pages that has just made a pass."""
    prefix = Prefix(share, range(0, 10 * pages + 1, 10), lambda: None, busy=True)
    pool.grow(prefix)
    prefix.busy = busy
    return prefix


def test_the_idle_dataset_used_longest_ago_gives_way():
    pool = Pool(1000)
    share = pool.share("")
    first, second = scanned(pool, share, 40), scanned(pool, share, 40)
    pool.grow(first)
    third = scanned(pool, share, 50)
    assert (first.pages, second.pages, third.pages) == (40, 10, 50)


def test_busy_datasets_of_one_tenant_do_not_take_pages_from_each_other():
    pool = Pool(1000)
    first, second = (scanned(pool, pool.share(""), 80, busy=True) for _ in range(2))
    assert [pool.grow(prefix) for prefix in (first, second, first)] == [0, 0, 0]
    assert (first.pages, second.pages) == (80, 20)


def test_a_scan_leaves_another_tenant_its_weighted_share():
    pool = Pool(1000)
    small = scanned(pool, pool.share("a", weight=3), 100)
    scan = scanned(pool, pool.share("b"), 10_000, busy=True)
    assert (small.pages, scan.pages) == (75, 25)


def test_a_tenant_gets_its_share_back_even_from_a_busy_one():
    pool = Pool(1000)
    scan = scanned(pool, pool.share("a"), 10_000, busy=True)
    late = scanned(pool, pool.share("b"), 10_000, busy=True)
    pool.grow(scan)
    assert (scan.pages, late.pages) == (50, 50)


def test_pages_stay_within_a_quota_and_make_way_for_charges():
    pool = Pool(1000)
    share = pool.share("a", limit=300)
    old, new = scanned(pool, share, 20), scanned(pool, share, 25, busy=True)
    assert (old.pages, new.pages) == (5, 25)
    pool.charge(share, 95)
    assert (old.pages, new.pages) == (0, 20)
    pool.charge(share, -95)
    pool.grow(new)
    assert new.pages == 25


def test_a_charge_takes_a_tenants_own_pages_before_anothers_share():
    pool = Pool(1000)
    theirs, ours = scanned(pool, pool.share("a"), 40), scanned(pool, pool.share("b"), 60, busy=True)
    assert pool.room(ours.share) == 600
    pool.charge(ours.share, 600)
    assert (theirs.pages, ours.pages) == (40, 0)
    pool.charge(ours.share, 100)
    assert (theirs.pages, pool.free) == (30, 0)
