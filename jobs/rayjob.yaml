# A nightly count on KubeRay: `kubectl create -f jobs/rayjob.yaml`. See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: headcount-
spec:
  entrypoint: python /home/ray/headcount/jobs/count.py s3://bucket/frames --out s3://bucket/counts # CHANGE
  backoffLimit: 2 # A retry counts only the remaining files.
  activeDeadlineSeconds: 72000
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 120 # Time for Prometheus to collect the last values.
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          serviceAccountName: headcount # CHANGE: one with the storage policy of docs/aws.md.
          containers:
            - name: head
              image: &image REGISTRY/headcount:0.1.0 # CHANGE
              resources:
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: headcount # CHANGE
            containers:
              - name: worker
                image: *image
                resources:
                  limits: { cpu: "8", memory: 16Gi }
