# kubectl apply --kustomize deploy/kubernetes, after making the Secrets in docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replicas.yaml, autoscaler.yaml, balancer.yaml]
images:
  - {name: nndriver, newName: nndriver, newTag: 0.1.0} # Name the place where you pushed it.
configMapGenerator:
  - {name: nndriver-balancer, files: [haproxy.cfg]}
