apiVersion: v2
name: limpet
description: An OpenAI-compatible router that sends each image back to the engine that has it cached
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.30.0-0"
