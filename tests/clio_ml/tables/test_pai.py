import json
from pathlib import Path

import numpy as np
import pytest

from tests.clio_ml.tables.files import columns_of, numbers_of

COMMAND = (
    "pai -name kmeans -project algo_public -DinputTableName=input -DcenterCount=3 -Daccuracy=0.01 -Dseed=1 "
    "-DidxTableName=idx -DclusterCountTableName=count {} -DcenterTableName=center;"
)
SPARSE = (
    "-DenableSparse=true -DselectedColNames=kvs0,kvs1 -DappendColNames=id -DitemDelimiter=, -DkvDelimiter=:"
)
EXTERNAL = "-DinitCenterMethod=external -DinitCenterTableName=start"


@pytest.fixture
def _dense():
    Path("input.csv").write_text("id,f0,f1\nid1,1,2\nid2,1,3\nid3,1,4\nid4,0,3\nid5,0,4\n")
    Path("start.tsv").write_text("f0\tf1\n1\t2\n1\t3\n1\t4\n")


@pytest.fixture
def _sparse():
    Path("input.csv").write_text(
        "id;kvs0;kvs1\n"
        "1;0:0.1,1:0.2;2:0.3,3:0.4\n2;0:1.1,2:1.2;4:1.3,5:1.4\n3;0:2.1,3:2.2;6:2.3,7:2.4\n"
        "4;0:3.1,4:3.2;8:3.3,9:3.4\n5;0:5.1,5:5.2;10:5.3,6:5.4\n"
    )


@pytest.mark.usefixtures("_dense")
def test_dense_rows_from_external_centres(clio):
    clio(COMMAND.format(f"{EXTERNAL} -DappendColNames=f0,f1 -Dloop=10 -DmodelName=model_"))
    expected = "f0,f1,cluster_index,distance\n1,2,0,0\n1,3,1,0.5\n1,4,2,0.5\n0,3,1,0.5\n0,4,2,0.5\n"
    assert Path("idx.csv").read_text() == expected
    assert Path("count.csv").read_text() == "cluster_index,cluster_count\n0,1\n1,2\n2,2\n"
    assert Path("center.csv").read_text() == "cluster_index,f0,f1\n0,1,2\n1,0.5,3\n2,0.5,4\n"
    clio("predict input.csv --model model_.model --append f0,f1 --out new")
    assert Path("new/assignments.csv").read_text() == expected


@pytest.mark.usefixtures("_dense")
def test_a_random_start_into_a_partition(clio):
    clio(COMMAND.format("-DidxTablePartition=day=7 -DcoreNum=1 -DmemSizePerCore=1024"))
    assert sorted(set(columns_of("idx/day=7/part-0.csv")["cluster_index"])) == ["0", "1", "2"]


@pytest.mark.usefixtures("_sparse")
def test_sparse_rows_from_the_first_three(clio):
    summary = json.loads(clio(COMMAND.format(f"{SPARSE} -DinitCenterMethod=topk --json")))
    assert columns_of("idx.csv")["cluster_index"] == ["0", "0", "0", "1", "2"]
    assert summary["objective"] == pytest.approx(15.3533, abs=1e-4)


@pytest.mark.usefixtures("_sparse")
def test_sparse_centres_keep_their_form(clio):
    Path("start.csv").write_text(
        "cluster_index;kvs0;kvs1\n"
        "0;0:2.6,1:0,2:0,3:1.1,4:1.6,5:0;6:1.15,7:1.2,8:1.65,9:1.7,10:0\n"
        "1;0:5.1,1:0,2:0,3:0,4:0,5:5.2;6:5.4,7:0,8:0,9:0,10:5.3\n"
        "2;0:0.6,1:0.1,2:0.75,3:0.2,4:0.65,5:0.7;6:0,7:0,8:0,9:0,10:0\n"
    )
    clio(COMMAND.format(f"{SPARSE} {EXTERNAL}"))
    assert list(numbers_of("idx.csv", "cluster_index")) == [2, 2, 0, 0, 1]
    written = columns_of("center.csv")
    for row, line in enumerate(Path("start.csv").read_text().splitlines()[1:]):
        for name, cell in zip(("kvs0", "kvs1"), line.split(";")[1:], strict=True):
            found, given = (
                [pair.split(":") for pair in each.split(",")] for each in (written[name][row], cell)
            )
            assert np.allclose(np.array(found, float), np.array(given, float))


@pytest.mark.usefixtures("_dense")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-DcentreCount=3", "did you mean 'centerCount'"),
        ("-Dloop=many", "-Dloop=many"),
        ("-DinitCenterMethod=best", "topk"),
        ("-DinitCenterMethod=external", "-DinitCenterTableName is required"),
        ("-DinputTableName=absent", "no table 'absent'"),
        ("-DidxTableName=../up", "a table's name"),
        ("-DcoreNum=2", "together"),
    ],
)
def test_mistakes(clio, flags, message):
    assert message in clio(COMMAND.format(flags), 2)
