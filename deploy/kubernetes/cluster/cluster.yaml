# A persistent cluster to connect to. docs/kubernetes.md explains the sizes.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: ensembles
spec:
  worker:
    replicas: 0  # the autoscaler sets it
    spec:
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: dask-ensembles
          resources:
            limits: {cpu: "8", memory: 32Gi}
            requests: {ephemeral-storage: 100Gi}
          args:
            - dask
            - worker
            - --name=$(DASK_WORKER_NAME)
            - --nthreads=$(CPU_LIMIT)
            - --memory-limit=$(MEMORY_LIMIT)
            - --local-directory=/scratch
            - --no-dashboard
          env:
            - {name: CPU_LIMIT, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
            - {name: MEMORY_LIMIT, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
          envFrom:
            - secretRef: {name: dask-ensembles-storage}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
          securityContext: &unprivileged
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: scratch, emptyDir: {}}
  scheduler:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          image: dask-ensembles
          resources:
            requests: {cpu: "2"}  # it chooses the splits, so every tree waits for it
            limits: {memory: 4Gi}
          # Leave Dask's HTTP API off: the operator would prefer it, and the worker count that it reports ignores fits.
          args: [dask, scheduler, --host=0.0.0.0, --no-dashboard]
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
            timeoutSeconds: 10
          securityContext: *unprivileged
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: the-clusters-name, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
