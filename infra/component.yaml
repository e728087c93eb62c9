AWSTemplateFormatVersion: "2010-09-09"
Description: rollserve as an inference component that scales to zero, named after its stack

Parameters:
  Image:
    Type: String
    Description: What `make push` printed
  Role:
    Type: String
    Description: The execution role's ARN, from foundation.yaml
  ModelId:
    Type: String
    Description: A Hub id, or an s3:// prefix or archive that the role may read
  InstanceType:
    Type: String
    Default: ml.g5.2xlarge
  InferenceAmiVersion:
    Type: String
    Default: al2023-ami-sagemaker-inference-gpu-4-1
    Description: Applies to GPU instances only. This one has the driver for CUDA 13. Empty leaves it to SageMaker
  MaxInstances:
    Type: Number
    Default: 4
    MinValue: 1
  TargetConcurrency:
    Type: Number
    Default: 16
    MinValue: 1
    Description: Open requests for each copy of the model. Keep it under the batch size, 32 by default
  AlarmTopic:
    Type: String
    Default: ""
    Description: The ARN of an SNS topic to tell, if any
  Variables:
    Type: String
    Default: ""
    NoEcho: true
    MaxLength: 1024  # SageMaker's limit on one variable, which is how this is passed
    AllowedPattern: '(\s*\{[\s\S]*\}\s*)?'
    ConstraintDescription: must be a JSON object of at most 1024 characters. Put longer settings in serving.properties
    Description: 'More variables for the container, such as {"OPTION_MAX_MODEL_LEN": "4096"}'
  Subnets:
    Type: CommaDelimitedList
    Default: ""
    Description: Subnet ids, to run in your VPC. Give SecurityGroups too
  SecurityGroups:
    Type: CommaDelimitedList
    Default: ""
    Description: Security group ids, to run in your VPC
  KmsKey:
    Type: String
    Default: ""
    Description: The id, ARN or alias of a key for each instance's EBS volume
  VolumeSizeInGB:
    Type: Number
    Default: 0
    MinValue: 0
    MaxValue: 512
    Description: 0 leaves it to SageMaker, as an instance type with local NVMe storage must
  KeepInstanceCount:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Set it to true on the first update, or an update starts again from one instance. AWS documents it for updates only
  LatencyMetric:
    Type: String
    Default: ModelLatency
    AllowedValues: [ModelLatency, FirstChunkModelLatency]
    Description: For the latency alarm. Choose FirstChunkModelLatency if callers stream, as a healthy stream can last minutes
  MemoryInMb:
    Type: Number
    Default: 16384
    Description: Host memory for each copy
  Gpus:
    Type: Number
    Default: 1
    MinValue: 0
    MaxValue: 8
    Description: For each copy. Applies to GPU instances only
  Cpus:
    Type: Number
    Default: 2
    MinValue: 0.25
    Description: Cores for each copy that has no GPU

Conditions:
  # CloudFormation has no "starts with", but nothing comes before a prefix.
  IsGpuInstance: !Or
    - !Equals [!Select [0, !Split [ml.g, !Ref InstanceType]], ""]
    - !Equals [!Select [0, !Split [ml.p, !Ref InstanceType]], ""]
  HasAmi: !And
    - Condition: IsGpuInstance
    - !Not [!Equals [!Ref InferenceAmiVersion, ""]]
  HasTopic: !Not [!Equals [!Ref AlarmTopic, ""]]
  HasVariables: !Not [!Equals [!Ref Variables, ""]]
  HasVpc: !Or  # either, so that giving only one fails, and does not deploy outside the VPC
    - !Not [!Equals [!Join ["", !Ref Subnets], ""]]
    - !Not [!Equals [!Join ["", !Ref SecurityGroups], ""]]
  HasKmsKey: !Not [!Equals [!Ref KmsKey, ""]]
  HasVolumeSize: !Not [!Equals [!Ref VolumeSizeInGB, 0]]
  KeepsInstanceCount: !Equals [!Ref KeepInstanceCount, "true"]
  HasGpu: !And
    - Condition: IsGpuInstance
    - !Not [!Equals [!Ref Gpus, 0]]

# The model and the config have no names, so that CloudFormation can replace them.
Resources:
  Model:
    Type: AWS::SageMaker::Model
    Properties:
      ExecutionRoleArn: !Ref Role
      PrimaryContainer:
        Image: !Ref Image
        Environment:
          HF_MODEL_ID: !Ref ModelId
          ROLLSERVE_VARIABLES: !If [HasVariables, !Ref Variables, !Ref AWS::NoValue]
      VpcConfig: !If
        - HasVpc
        - {Subnets: !Ref Subnets, SecurityGroupIds: !Ref SecurityGroups}
        - !Ref AWS::NoValue

  Config:
    Type: AWS::SageMaker::EndpointConfig
    Properties:
      ExecutionRoleArn: !Ref Role
      VpcConfig: !If
        - HasVpc
        - {Subnets: !Ref Subnets, SecurityGroupIds: !Ref SecurityGroups}
        - !Ref AWS::NoValue
      KmsKeyId: !If [HasKmsKey, !Ref KmsKey, !Ref AWS::NoValue]
      ProductionVariants:
        - VariantName: AllTraffic
          InstanceType: !Ref InstanceType
          InitialInstanceCount: 1
          VolumeSizeInGB: !If [HasVolumeSize, !Ref VolumeSizeInGB, !Ref AWS::NoValue]
          InferenceAmiVersion: !If [HasAmi, !Ref InferenceAmiVersion, !Ref AWS::NoValue]
          RoutingConfig:
            RoutingStrategy: LEAST_OUTSTANDING_REQUESTS
          ManagedInstanceScaling:
            Status: ENABLED
            MinInstanceCount: 0
            MaxInstanceCount: !Ref MaxInstances

  Endpoint:
    Type: AWS::SageMaker::Endpoint
    Properties:
      EndpointName: !Ref AWS::StackName
      EndpointConfigName: !GetAtt Config.EndpointConfigName
      RetainAllVariantProperties: !If [KeepsInstanceCount, true, !Ref AWS::NoValue]

  Component:
    Type: AWS::SageMaker::InferenceComponent
    Properties:
      InferenceComponentName: !Ref AWS::StackName
      EndpointName: !GetAtt Endpoint.EndpointName
      VariantName: AllTraffic
      RuntimeConfig:
        CopyCount: 1
      Specification:
        ModelName: !GetAtt Model.ModelName
        StartupParameters:
          ContainerStartupHealthCheckTimeoutInSeconds: 1200
        ComputeResourceRequirements:
          MinMemoryRequiredInMb: !Ref MemoryInMb
          NumberOfAcceleratorDevicesRequired: !If [HasGpu, !Ref Gpus, !Ref AWS::NoValue]
          NumberOfCpuCoresRequired: !If [HasGpu, !Ref AWS::NoValue, !Ref Cpus]

  Capacity:
    Type: AWS::ApplicationAutoScaling::ScalableTarget
    DependsOn: Component
    Properties:
      ServiceNamespace: sagemaker
      ResourceId: !Sub inference-component/${AWS::StackName}
      ScalableDimension: sagemaker:inference-component:DesiredCopyCount
      MinCapacity: 0
      MaxCapacity: !Ref MaxInstances

  # Not by invocations, which count a long reply and a short one alike.
  ScaleOnConcurrency:
    Type: AWS::ApplicationAutoScaling::ScalingPolicy
    Properties:
      PolicyName: concurrency
      PolicyType: TargetTrackingScaling
      ScalingTargetId: !Ref Capacity
      TargetTrackingScalingPolicyConfiguration:
        TargetValue: !Ref TargetConcurrency
        ScaleOutCooldown: 120
        ScaleInCooldown: 600
        PredefinedMetricSpecification:
          PredefinedMetricType: SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution

  # With no copies there is no concurrency to track, so the first refused request wakes one.
  Wake:
    Type: AWS::ApplicationAutoScaling::ScalingPolicy
    Properties:
      PolicyName: wake
      PolicyType: StepScaling
      ScalingTargetId: !Ref Capacity
      StepScalingPolicyConfiguration:
        AdjustmentType: ChangeInCapacity
        MetricAggregationType: Maximum
        Cooldown: 600
        StepAdjustments:
          - {MetricIntervalLowerBound: 0, ScalingAdjustment: 1}

  WakeAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A request came while no copy was running
      Namespace: AWS/SageMaker
      MetricName: NoCapacityInvocationFailures
      Dimensions:
        - {Name: InferenceComponentName, Value: !Ref AWS::StackName}
      Statistic: Sum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Wake]

  ErrorAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Workers are dying, or the queue is full
      Namespace: AWS/SageMaker
      MetricName: Invocation5XXErrors
      Dimensions:
        - {Name: InferenceComponentName, Value: !Ref AWS::StackName}
      Statistic: Sum
      Period: 60
      EvaluationPeriods: 5
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: !If [HasTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]

  LatencyAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Replies, or their first chunks, take nearly the 60 s that SageMaker allows
      Namespace: AWS/SageMaker
      MetricName: !Ref LatencyMetric
      Dimensions:
        - {Name: InferenceComponentName, Value: !Ref AWS::StackName}
      ExtendedStatistic: p99
      Period: 60
      EvaluationPeriods: 5
      ComparisonOperator: GreaterThanThreshold
      Threshold: 45000000  # microseconds
      TreatMissingData: notBreaching
      AlarmActions: !If [HasTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]

Outputs:
  EndpointName:
    Value: !GetAtt Endpoint.EndpointName
  InferenceComponentName:
    Value: !Ref AWS::StackName
