"""Submit requests.jsonl as a Ray job. Usage: python batch_job.py DASHBOARD_URL OUTPUT [rayspec's flags]

OUTPUT is an absolute path on shared storage, or a URI. If the job stops early, run this again.
"""

import asyncio
import shlex
import sys
from pathlib import Path

from ray.job_submission import JobStatus, JobSubmissionClient

dashboard, *arguments = sys.argv[1:]
client = JobSubmissionClient(dashboard)
job = client.submit_job(
    entrypoint=shlex.join(["python", "-m", "rayspec", "batch", "requests.jsonl", *arguments]),
    runtime_env={"working_dir": str(Path(__file__).parent)},
)


async def follow():
    async for text in client.tail_job_logs(job):
        print(text, end="")


asyncio.run(follow())
sys.exit(client.get_job_status(job) != JobStatus.SUCCEEDED)
