"""A Ray cluster and an S3 server on loopback, for tests and benchmarks. Neither asks anything of another machine."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from unittest.mock import patch

from llama_process import free_port
from pyarrow import fs

WEED = shutil.which("weed")
ALONE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "AWS_EC2_METADATA_DISABLED": "true"}
ALONE["RAY_worker_niceness"] = "0"  # Other tests would otherwise starve the workers.
KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_REGION": "us-east-1"}


@contextmanager
def ray_cluster(nodes):
    """Connects this process to a new cluster, whose nodes have one core each."""
    with patch.dict(
        os.environ, ALONE | {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_AUTH_TOKEN": secrets.token_hex()}
    ):
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**30, "node_ip_address": "127.0.0.1"}
        with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):  # Ray then uses no other address.
            cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
            try:
                for _ in range(nodes - 1):
                    cluster.add_node(**node)
                ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()


@contextmanager
def s3_server(folder):
    """Starts SeaweedFS with the bucket `rows`, and points the environment at it."""
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    credentials = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
    (config := folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ports | {"ip": "127.0.0.1", "dir": folder, "s3": "true", "s3.config": config, "s3.port.iceberg": 0}
    flags |= {"master.telemetry": "false", "master.peers": "none", "master.volumeSizeLimitMB": 16, "volume.max": 40}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    words = [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        patch.dict(os.environ, ALONE | KEYS | {"AWS_ENDPOINT_URL": endpoint, "NO_PROXY": "127.0.0.1"}),
        (log := folder / "log").open("w") as output,
        subprocess.Popen(words, cwd=folder, stdout=output, stderr=output) as process,
    ):
        try:
            keys = {"access_key": credentials["accessKey"], "secret_key": credentials["secretKey"]}
            system = fs.S3FileSystem(**keys, region="us-east-1", endpoint_override=endpoint, allow_bucket_creation=True)
            deadline = time.monotonic() + 120
            while True:
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
                with suppress(OSError):
                    system.create_dir("rows")
                    with system.open_output_stream("rows/ready") as file:
                        file.write(b"yes")
                    break
                time.sleep(0.1)
            yield system
        finally:
            process.kill()
