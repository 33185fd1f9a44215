"""The manifests in deploy/kubernetes, unchanged, on the files that the Dockerfile installs, with data in S3."""

import json
import sys

import pytest
from distributed.system import MEMORY_LIMIT

from dask_ensembles import GradientBoostingClassifier, load
from tests.deployment.host import ROOT
from tests.deployment.image import build_image
from tests.deployment.kubernetes import start_kubernetes
from tests.support import assert_same_model, fit_in_process, make_mixed_table, split_frame, write_shards

pytestmark = [pytest.mark.services, pytest.mark.timeout(1500)]

MANIFESTS = ROOT / "deploy" / "kubernetes"
SECRET = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_EC2_METADATA_DISABLED": "true",
}
TABLE = make_mixed_table(2_000).rename(columns={"y": "late"})
LIST_WORKERS_SCRIPT = """
import distributed, json
workers = distributed.Client("127.0.0.1:8786").scheduler_info()["workers"].values()
print(json.dumps({w["name"]: [w["nthreads"], w["memory_limit"], w["local_directory"]] for w in workers}))
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kubernetes")
    with start_kubernetes(directory, ["train", "ensembles"]) as kubernetes:
        # The Pods must meet the strictest standard that a namespace can set.
        kubernetes.run_kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        literals = [f"--from-literal={name}={value}" for name, value in SECRET.items()]
        kubernetes.run_kubectl("create", "secret", "generic", "dask-ensembles-storage", *literals)
        storage = kubernetes.host.start_process("moto_server", "-H", "127.0.0.1", "-p", "9000")
        storage.wait_until(lambda: "Running on" in storage.output)
        write_shards(directory / "flights", *split_frame(TABLE, 3))
        run_s3_code(kubernetes, "s3.mkdir('my-bucket'); s3.put('flights/', 'my-bucket/flights/', recursive=True)")
        yield kubernetes


def run_s3_code(kubernetes, code):
    return kubernetes.host.run_command(
        sys.executable, "-c", f"import s3fs; s3 = s3fs.S3FileSystem(); {code}", environment=SECRET
    )


@pytest.fixture
def run_pod(kubernetes, image):
    started = []

    def run_pod(pod):
        started.append(kubernetes.run_pod(pod, image))
        return started[-1]

    yield run_pod
    for process in started:
        process.kill()


def assert_is_private(kubernetes, name, pods):
    """Check the NetworkPolicy's selectors. Its enforcement cannot be tested without a network plugin."""
    policy = kubernetes.get_resource("networkpolicy", name)["spec"]
    policy_labels = policy["podSelector"]["matchLabels"]
    assert all(policy_labels.items() <= pod["metadata"]["labels"].items() for pod in pods)
    assert policy["ingress"][0]["from"] == [{"podSelector": {"matchLabels": policy_labels}}]
    assert all(peer["podSelector"]["matchLabels"] for rule in policy["ingress"] for peer in rule["from"])
    service = kubernetes.get_resource("service", f"{name}-scheduler")["spec"]
    selected_pods = [pod for pod in pods if service["selector"].items() <= pod["metadata"]["labels"].items()]
    assert (service["type"], selected_pods) == ("ClusterIP", pods[:1])


def test_image_matches_locked_requirements(image, kubernetes):
    frozen = kubernetes.host.run_command(*image.build_command(["pip", "freeze", "--exclude", "dask-ensembles"]))
    locked = [line for line in (ROOT / "deploy/image/requirements.txt").read_text().splitlines() if line[0] != "#"]
    assert sorted(frozen.lower().replace("_", "-").split()) == sorted(locked)
    assert kubernetes.host.run_command(*image.build_command(["id", "-u"])) == "1000\n"


def test_job_reads_data_from_s3_and_writes_model_to_s3(kubernetes, image, run_pod):
    kubernetes.run_kubectl("apply", "--validate=strict", "-k", MANIFESTS / "job")
    [scheduler], [runner] = (kubernetes.wait_for_pods("train", component) for component in ("scheduler", "job-runner"))
    workers = kubernetes.wait_for_pods("train", "worker", 4)
    assert_is_private(kubernetes, "train", [scheduler, runner, *workers])
    compiled = image.list_kernels()

    processes = [run_pod(pod) for pod in (scheduler, *workers[:2])]
    for worker in processes[1:]:
        worker.wait_until(lambda worker=worker: "Registered to" in worker.output)
    joined = json.loads(kubernetes.host.run_command(sys.executable, "-c", LIST_WORKERS_SCRIPT))
    assert set(joined) == {pod["metadata"]["name"].rsplit("-", 2)[0] for pod in workers[:2]}
    for threads, memory_limit, directory in joined.values():
        assert (threads, memory_limit, directory[:9]) == (8, min(32 * 2**30, MEMORY_LIMIT), "/scratch/")

    processes.append(run_pod(runner))
    assert "(workers: 2, threads: 16)" in processes[-1].wait_for_success()
    assert run_s3_code(
        kubernetes, "s3.get('my-bucket/models/late.dens', '.'); print(*s3.find('my-bucket/models'))"
    ).split() == ["my-bucket/models/late.dens"]
    model = load(saved := kubernetes.host.directory / "late.dens")
    local = GradientBoostingClassifier(random_state=model.seed_, verbose=False)
    assert_same_model(model, fit_in_process(local, TABLE, "late"))
    assert compiled and image.list_kernels() == compiled, "add a fit that needs these to compile_kernels.py"
    written = [process.output for process in processes] + [saved.read_text("latin-1"), json.dumps([runner, *workers])]
    assert not any(SECRET["AWS_SECRET_ACCESS_KEY"] in text for text in written)

    kubernetes.set_pod_status(runner, phase="Succeeded")
    kubernetes.operator.wait_until(
        lambda: kubernetes.get_resource("daskjob", "train")["status"]["jobStatus"] == "Successful"
    )
    kubernetes.operator.wait_until(
        lambda: not kubernetes.list_pods("train", "worker") + kubernetes.list_pods("train", "scheduler")
    )


def test_persistent_cluster_scales_up_for_client_without_data_access(kubernetes, image, run_pod, tmp_path):
    kubernetes.run_kubectl("apply", "--validate=strict", "-k", MANIFESTS / "cluster")
    [scheduler] = kubernetes.wait_for_pods("ensembles", "scheduler")
    process = run_pod(scheduler)
    process.wait_until(lambda: "Scheduler at" in process.output)
    probe = scheduler["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]
    kubernetes.host.run_command(
        sys.executable, "-c", f"import urllib.request as r; r.urlopen('http://127.0.0.1:8787{probe}')"
    )
    conditions = [{"type": name, "status": "True"} for name in ("Ready", "ContainersReady")]
    kubernetes.set_pod_status(scheduler, phase="Running", conditions=conditions)
    assert not kubernetes.list_pods("ensembles", "worker")

    parameters = {"n_estimators": 5, "learning_rate": 0.1, "random_state": 1}
    train = ["dask-ensembles", "train", "s3://my-bucket/flights/", "--target=late"]
    train += ["--out=/laptop/m", "--scheduler=127.0.0.1:8786", *(f"--set={k}={v}" for k, v in parameters.items())]
    no_storage = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_EC2_METADATA_DISABLED": "true"}
    client, running = kubernetes.host.start_process(*image.build_command(train, no_storage, {"/laptop": tmp_path})), {}

    def sync_worker_pods():
        pods = {pod["metadata"]["name"]: pod for pod in kubernetes.list_pods("ensembles", "worker")}
        for name in running.keys() - pods.keys():
            running.pop(name).kill()
        running.update({name: run_pod(pod) for name, pod in pods.items() if name not in running})
        return list(pods.values())

    assert_is_private(kubernetes, "ensembles", [scheduler, *client.wait_until(sync_worker_pods)])
    kubernetes.operator.wait_until(lambda: not sync_worker_pods() and not client.is_running())
    client.wait_for_success()
    assert_same_model(load(tmp_path / "m"), fit_in_process(GradientBoostingClassifier(**parameters), TABLE, "late"))
