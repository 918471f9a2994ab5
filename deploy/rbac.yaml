# The least that a person or a CI account needs, in one namespace:
#
#   kubectl apply -n NAMESPACE -f deploy/rbac.yaml
#   kubectl create rolebinding podwright -n NAMESPACE --role podwright --serviceaccount NAMESPACE:ci
#
# Bind `podwright-extras` too for submit, --detach, passEnv, MPI or a gang scheduler, or keep only the rules that you use.
# Bind `podwright-reach` too for `exec`, `forward`, `download` and `dev`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwright}
rules:
  - {apiGroups: [""], resources: [pods, configmaps], verbs: [create, get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [services], verbs: [create, delete]}
  # To say why a pod is slow to start, and to tell an eviction that ends with exit code 0 from a success.
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwright-extras}
rules:
  # submit and --detach: the supervisor's Job and its account, which can get no right that this one lacks.
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [create]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [create]}
  # The values of a role's passEnv, and with MPI each attempt's ssh keys.
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  # Gang schedulers.
  - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [create, delete]}
  # `get` and `list` are only to say why Kueue holds a gang or a supervisor.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwright-reach}
rules:
  # `exec` is also how long logs get to `storage` and back.
  # These reach into every pod of the namespace, not only Podwright's. A WebSocket is a `get`; from 1.35 it needs both.
  - {apiGroups: [""], resources: [pods/exec, pods/portforward], verbs: [get, create]}
