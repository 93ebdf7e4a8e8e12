# `kubectl cp` needs a running pod, and the server's has ended. This one sees the runs, and no key.
apiVersion: v1
kind: Pod
metadata: {name: proxgrid-results}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: results
      image: proxgrid:torch
      command: [sleep, "3600"]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: state, mountPath: /runs, subPath: runs, readOnly: true}]
  volumes: [{name: state, persistentVolumeClaim: {claimName: proxgrid-server}}]
