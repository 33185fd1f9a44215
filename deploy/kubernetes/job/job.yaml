# One training run, on a cluster that is deleted when it ends. docs/kubernetes.md explains the sizes.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: train
spec:
  job:
    spec:
      restartPolicy: Never  # an error ends the job and frees its workers; a new job resumes from the checkpoint
      terminationGracePeriodSeconds: 120  # to save the checkpoint
      automountServiceAccountToken: false
      containers:
        - name: fit
          image: dask-ensembles
          args:
            - dask-ensembles
            - train
            - s3://my-bucket/flights/
            - --target=late
            - --checkpoint=s3://my-bucket/models/late.checkpoint
            - --out=s3://my-bucket/models/late.dens
          env:
            # This Pod may start well before the scheduler's.
            - {name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 15 minutes}
          envFrom: &credentials
            - secretRef: {name: dask-ensembles-storage}
          resources:
            requests: {cpu: "1"}
            limits: {memory: 4Gi}
          securityContext: &unprivileged
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
  cluster:
    spec:
      worker:
        replicas: 4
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
              envFrom: *credentials
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
              securityContext: *unprivileged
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
