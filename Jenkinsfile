// Needs the Lockable Resources, HTML Publisher and Coverage plugins. The CPU agents need micromamba. docs/gate.md says what to adapt.
pipeline {
    agent none
    options {
        timeout(time: 90, unit: 'MINUTES')
    }
    parameters {
        string(name: 'NPU_LABEL', defaultValue: 'ascend910b', description: 'The label of agents with at least 4 cards')
    }
    stages {
        stage('CPU checks') {
            agent { label 'linux' }
            steps {
                sh 'make clean-reports lint'
                // A finding must reach the gate, which shows it, so it fails the stage and lets the pipeline go on.
                catchError(stageResult: 'FAILURE') { sh 'make verify' }
                catchError(stageResult: 'FAILURE') { sh 'make mutants' }
                catchError(stageResult: 'FAILURE') { sh 'make test' }
                catchError(stageResult: 'FAILURE') { sh 'make oldest' }
                stash name: 'cpu', includes: 'reports/**, .coverage', useDefaultExcludes: false, allowEmpty: true
            }
        }
        stage('System tests') {
            when {
                beforeAgent true
                expression { currentBuild.currentResult == 'SUCCESS' }  // cards are scarce
            }
            agent { label params.NPU_LABEL }
            steps {
                sh 'make clean-reports'
                lock(resource: "npu-cards-${env.NODE_NAME}") {
                    catchError(stageResult: 'FAILURE') { sh 'make system DEVICE=npu' }
                }
                stash name: 'npu', includes: 'reports/**', allowEmpty: true
            }
        }
        stage('Gate') {
            agent { label 'linux' }
            environment {
                TARGET = "${env.CHANGE_TARGET ?: 'main'}"
                COMPARE_BRANCH = "origin/${env.CHANGE_TARGET ?: 'main'}"
            }
            steps {
                // A multibranch job fetches only the branch that it builds. This fetches with the job's own credentials.
                checkout scmGit(
                    branches: scm.branches,
                    extensions: scm.extensions,
                    userRemoteConfigs: scm.userRemoteConfigs.collect { remote -> [
                        name: remote.name, url: remote.url, credentialsId: remote.credentialsId,
                        refspec: "${remote.refspec} +refs/heads/${env.TARGET}:refs/remotes/origin/${env.TARGET}",
                    ] },
                )
                sh 'make clean-reports'
                unstash 'cpu'
                catchError(stageResult: 'FAILURE') { unstash 'npu' }
                sh 'make gate DEVICE=npu'
            }
            post {
                always {
                    junit testResults: 'reports/*.junit.xml', allowEmptyResults: true
                    recordCoverage tools: [[parser: 'COBERTURA', pattern: 'reports/cobertura.xml']]
                    publishHTML target: [
                        reportName: 'hp-verify', reportDir: 'reports', reportFiles: 'index.html',
                        keepAll: true, allowMissing: true, alwaysLinkToLastBuild: true,
                    ]
                    archiveArtifacts artifacts: 'reports/*.json, reports/*.md', allowEmptyArchive: true
                }
            }
        }
    }
}
