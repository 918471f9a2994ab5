apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: seed, namespace: a}
spec:
  nprocPerNode: "2"
  runPolicy: {backoffLimit: 2, activeDeadlineSeconds: 60, schedulingPolicy: {queue: q}}
  pytorchReplicaSpecs:
    Master: &role
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata: {labels: {a: b}}
        spec:
          volumes: [{name: v, emptyDir: {}}]
          containers:
            - name: pytorch
              image: base:1
              command: [python]
              args: ["$(A)"]
              env: [{name: A, value: b}]
              volumeMounts: [{name: v, mountPath: /v}]
              resources: {limits: {nvidia.com/gpu: 1, memory: 1Gi}}
    Worker: *role
