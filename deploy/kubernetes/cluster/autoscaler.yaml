apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: the-clusters-name
spec:
  cluster: the-clusters-name
  minimum: 0
  maximum: 16
