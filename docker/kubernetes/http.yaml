apiVersion: v1
kind: Service
metadata:
  name: disagg-transfer-http
spec:
  selector:
    app.kubernetes.io/name: disagg-transfer
    app.kubernetes.io/component: http
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-transfer-http
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: disagg-transfer
      app.kubernetes.io/component: http
  template:
    metadata:
      labels:
        app.kubernetes.io/name: disagg-transfer
        app.kubernetes.io/component: http
    spec:
      terminationGracePeriodSeconds: 960  # above request_timeout
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: http
          image: disagg-transfer
          args: [http, --listen, "[::]:8000"]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 8Gi}  # http.max_held, and room for a lone request that passes it
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # SIGTERM closes the port, so the Service must have stopped sending here
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/disagg-transfer, readOnly: true}
            - {name: keys, mountPath: /etc/disagg-transfer-keys, readOnly: true}
      volumes:
        - name: config
          configMap: {name: disagg-transfer}
        - name: keys
          secret:
            secretName: disagg-transfer-keys
            defaultMode: 0440
            items:  # not service.key
              - {key: client.key, path: client.key}
              - {key: http.token, path: http.token}
