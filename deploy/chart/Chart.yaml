apiVersion: v2
name: leakwatch
description: Finds why the memory of running jobs grows, on every node
type: application
version: 0.1.0
appVersion: "0.1.0"
