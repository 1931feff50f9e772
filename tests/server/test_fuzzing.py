"""schemathesis, on the server's own OpenAPI description."""

import os
import subprocess
import sys

import pytest
from servers import serving

EXAMPLES = os.environ.get("GRAFTLM_FUZZ_EXAMPLES", "15")


@pytest.mark.slow
def test_no_request_gets_a_server_error(folders, tmp_path):
    with serving(folders["shop"], folders["colours"], max_tokens=4, max_candidates=3) as client:
        words = ["run", f"{client.address}/openapi.json", "--seed", "1", "--max-examples", EXAMPLES]
        words += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
        words += [] if "GRAFTLM_FUZZ_EXAMPLES" in os.environ else ["--phases", "examples,fuzzing"]
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", *words]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(run.stdout)
        assert run.returncode == 0
        answered = next(
            family for family in client.state.metrics.registry.collect() if family.name == "graftlm_requests"
        )
        assert ("/v1/generate", "200") in {tuple(sample.labels.values()) for sample in answered.samples}
