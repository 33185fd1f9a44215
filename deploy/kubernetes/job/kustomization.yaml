apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml, ../private]

images:
  - name: dask-ensembles
    newName: registry.example/dask-ensembles
    newTag: 0.1.0

# The DaskJob's name is copied to the fields that refer to it.
replacements:
  - source: {kind: DaskJob, fieldPath: metadata.name}
    targets:
      - select: {kind: DaskJob}
        fieldPaths: ["spec.cluster.spec.scheduler.service.selector.[dask.org/cluster-name]"]
      - select: {kind: NetworkPolicy}
        fieldPaths:
          - metadata.name
          - spec.podSelector.matchLabels.[dask.org/cluster-name]
          - spec.ingress.0.from.0.podSelector.matchLabels.[dask.org/cluster-name]
          - spec.ingress.1.from.0.podSelector.matchLabels.dask-ensembles/client-of
