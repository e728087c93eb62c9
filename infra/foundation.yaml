AWSTemplateFormatVersion: "2010-09-09"
Description: What every rollserve endpoint needs, once for each region - a repository, a bucket and a role

Parameters:
  RepositoryName:
    Type: String
    Default: rollserve
  AllowVpc:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Lets the role make the network interfaces that an endpoint in your VPC needs
  KmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: (arn:[\w-]+:kms:[\w-]+:\d{12}:key/[\w-]+)?
    ConstraintDescription: must be the ARN of a key, and not an id or an alias
    Description: A key that the role may use, for models, volumes and asynchronous replies

Conditions:
  AllowsVpc: !Equals [!Ref AllowVpc, "true"]
  HasKmsKey: !Not [!Equals [!Ref KmsKeyArn, ""]]

Resources:
  Repository:
    Type: AWS::ECR::Repository
    Properties:
      RepositoryName: !Ref RepositoryName
      ImageScanningConfiguration:
        ScanOnPush: true

  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true

  Role:
    Type: AWS::IAM::Role
    Properties:
      Description: Lets an endpoint pull its image, read its model, and write its logs
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              Service: sagemaker.amazonaws.com
            Action: sts:AssumeRole
      Policies:
        - PolicyName: serve
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: LogIn  # which IAM cannot tie to a resource
                Effect: Allow
                Action: ecr:GetAuthorizationToken
                Resource: "*"
              - Sid: PullTheImage
                Effect: Allow
                Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
                Resource: !GetAtt Repository.Arn
              - Sid: ReadModelsAndInputs
                Effect: Allow
                Action: [s3:GetObject, s3:ListBucket]
                Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
              - Sid: WriteAsyncAndBatchOutputs
                Effect: Allow
                Action: [s3:PutObject, s3:AbortMultipartUpload]
                Resource: !Sub "${Bucket.Arn}/output/*"
              - Sid: WriteLogs
                Effect: Allow
                Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:DescribeLogStreams, logs:PutLogEvents]
                Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/*
              - Sid: WriteMetrics
                Effect: Allow
                Action: cloudwatch:PutMetricData
                Resource: "*"
                Condition:
                  StringLike:
                    cloudwatch:namespace: [/aws/sagemaker/*, AWS/SageMaker]

  VpcPolicy:
    Type: AWS::IAM::Policy
    Condition: AllowsVpc
    Properties:
      PolicyName: vpc
      Roles: [!Ref Role]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: JoinTheVpc
            Effect: Allow
            Action:
              - ec2:CreateNetworkInterface
              - ec2:CreateNetworkInterfacePermission
              - ec2:DeleteNetworkInterface
              - ec2:DeleteNetworkInterfacePermission
              - ec2:DescribeDhcpOptions
              - ec2:DescribeNetworkInterfaces
              - ec2:DescribeSecurityGroups
              - ec2:DescribeSubnets
              - ec2:DescribeVpcEndpoints
              - ec2:DescribeVpcs
            Resource: "*"

  KmsPolicy:
    Type: AWS::IAM::Policy
    Condition: HasKmsKey
    Properties:
      PolicyName: kms
      Roles: [!Ref Role]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ReadModelsAndWriteOutputs
            Effect: Allow
            Action: [kms:Decrypt, kms:DescribeKey, kms:Encrypt, kms:GenerateDataKey]
            Resource: !Ref KmsKeyArn
          - Sid: EncryptVolumes
            Effect: Allow
            Action: kms:CreateGrant
            Resource: !Ref KmsKeyArn
            Condition:
              Bool:
                kms:GrantIsForAWSResource: true

Outputs:
  Repository:
    Value: !GetAtt Repository.RepositoryUri
  Bucket:
    Value: !Ref Bucket
  Role:
    Value: !GetAtt Role.Arn
