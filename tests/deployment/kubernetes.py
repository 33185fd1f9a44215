"""A real Kubernetes control plane with the real Dask operator, but no kubelet: Pods run as processes."""

import base64
import importlib.metadata
import json
import re
from contextlib import contextmanager

from dask.utils import parse_bytes

from tests.deployment.host import start_isolated_host

NAMESPACE = "default"
CONTROLLERS = "deployment,replicaset,serviceaccount,garbagecollector,namespace"
CRD_DIRECTORY = "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds"


class Kubernetes:
    def __init__(self, host):
        self.host, self.operator = host, None

    def run_kubectl(self, *arguments):
        return self.host.run_command("kubectl", *arguments)

    def get_resource(self, *arguments):
        return json.loads(self.run_kubectl("get", *arguments, "--output=json"))

    def list_pods(self, cluster, component):
        selector = f"--selector=dask.org/cluster-name={cluster},dask.org/component={component}"
        return self.get_resource("pods", selector)["items"]

    def wait_for_pods(self, cluster, component, min_count=1):
        return self.operator.wait_until(
            lambda: pods if len(pods := self.list_pods(cluster, component)) >= min_count else None
        )

    def set_pod_status(self, pod, **status):
        patch = json.dumps({"status": status})
        self.run_kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "-p", patch)

    def run_pod(self, pod, image):
        [container] = pod["spec"]["containers"]
        environment, volumes = self._resolve_environment(container), {}
        assert not container["securityContext"]["runAsNonRoot"] or not image.user.startswith("0")
        for mount in container.get("volumeMounts", []):
            volumes[mount["mountPath"]] = self.host.directory / pod["metadata"]["name"] / mount["name"]
            volumes[mount["mountPath"]].mkdir(parents=True)
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], argument) for argument in container["args"]
        ]
        return self.host.start_process(*image.build_command(arguments, environment, volumes))

    def _resolve_environment(self, container):
        environment = {}
        for source in container.get("envFrom", []):
            secret = self.get_resource("secret", source["secretRef"]["name"])["data"]
            environment |= {name: base64.b64decode(value).decode() for name, value in secret.items()}
        for variable in container.get("env", []):
            if "valueFrom" in variable:
                bound, resource = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
                environment[variable["name"]] = str(parse_bytes(container["resources"][bound][resource]))
            else:
                environment[variable["name"]] = variable["value"]
        return environment


@contextmanager
def start_kubernetes(directory, clusters):
    """Yield a control plane on a host that resolves the scheduler Service of each Dask cluster in `clusters`."""
    names = [f"{name}-scheduler.{NAMESPACE}{domain}" for name in clusters for domain in ("", ".svc.cluster.local")]
    (directory / "tokens.csv").write_text("token,admin,admin,system:masters\n")
    with start_isolated_host(directory, names) as host:
        host.environment["KUBECONFIG"] = str(directory / "kubeconfig")
        kubernetes = Kubernetes(host)
        host.run_command("openssl", "genrsa", "-out", "accounts.key", "2048")
        host.start_process("etcd", "--data-dir=etcd", "--heartbeat-interval=500", "--election-timeout=2500")
        server = host.start_process(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://localhost",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        authority = f"--certificate-authority={directory}/certificates/apiserver.crt"
        kubernetes.run_kubectl("config", "set-cluster", "test", "--server=https://127.0.0.1:6443", authority)
        kubernetes.run_kubectl("config", "set-credentials", "admin", "--token=token")
        kubernetes.run_kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
        kubernetes.run_kubectl("config", "use-context", "test")
        server.wait_until(lambda: host.try_command("kubectl", "get", "--raw=/readyz").returncode == 0)
        kubernetes.run_kubectl(
            "create", "-f", importlib.metadata.distribution("dask-kubernetes").locate_file(CRD_DIRECTORY)
        )
        server.wait_until(
            lambda: (
                len(kubernetes.run_kubectl("api-resources", "--api-group=kubernetes.dask.org", "-oname").split()) == 4
            )
        )
        options = ["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false", f"--controllers={CONTROLLERS}"]
        manager = host.start_process("kube-controller-manager", *options)
        operator = ["kopf", "run", "-m", "dask_kubernetes.operator.controller", "--standalone", "--all-namespaces"]
        kubernetes.operator = host.start_process(*operator)
        manager.wait_until(lambda: host.try_command("kubectl", "get", "serviceaccount", "default").returncode == 0)
        yield kubernetes
