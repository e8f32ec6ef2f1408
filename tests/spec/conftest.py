import os
import shutil

import pytest


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    if not shutil.which("java") and not os.getenv("CI"):
        pytest.skip("needs Java")
    from pyspark.sql import SparkSession

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        spark_settings = {
            "spark.ui.enabled": False,
            "spark.driver.memory": "2g",
            "spark.sql.shuffle.partitions": 1,
            "spark.sql.session.timeZone": "Australia/Adelaide",  # must not affect the ids
            "spark.driver.host": "127.0.0.1",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("spark")),
        }
        with (
            SparkSession.builder.master("local[1]")
            .config(map=spark_settings)
            .getOrCreate() as session
        ):
            yield session
