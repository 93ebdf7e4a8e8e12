# The server is a Job, so a finished run is not started again. The clients outlive it, and as a
# StatefulSet they keep their names and their state. docs/deploy.md has the steps.
apiVersion: v1
kind: Service
metadata: {name: proxgrid-server}
spec:
  selector: {app: proxgrid-server}
  ports: [{port: 7470}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: proxgrid-server}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: proxgrid-server}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {app: proxgrid-server}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # They would add PROXGRID_SERVER_* variables beside those that proxgrid reads.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        # Otherwise each mount opens the keys to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: proxgrid:torch
          args: [server, /app, --retry, --run-config, min-nodes=4]
          readinessProbe: {tcpSocket: {port: 7470}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: state, mountPath: /state}]
      volumes: [{name: state, persistentVolumeClaim: {claimName: proxgrid-server}}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: proxgrid-client}
spec:
  replicas: 4
  serviceName: proxgrid-client
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: proxgrid-client}
  template:
    metadata:
      labels: {app: proxgrid-client}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: client
          image: proxgrid:torch
          args: [client, --accept-apps, --auto-partition]
          env:
            - name: PROXGRID_JOIN
              valueFrom: {secretKeyRef: {name: proxgrid-invitation, key: join}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: state, mountPath: /state}]
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
