# Whoever can reach a Dask port can run code there, with the workers' credentials.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: the-clusters-name
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: the-clusters-name}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: the-clusters-name}
    - from:
        - podSelector:
            matchLabels: {dask-ensembles/client-of: the-clusters-name}
        # The operator asks the scheduler for the target worker count and the workers to retire.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
      ports: [{port: 8786}, {port: 8787}]
