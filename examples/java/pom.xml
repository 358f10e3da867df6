<?xml version="1.0" encoding="UTF-8"?>
<!-- One Maven run builds and lints both JVM examples. Spring Boot's parent picks the versions. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>billing</groupId>
  <artifactId>clients</artifactId>
  <version>0.1.0</version>
  <packaging>pom</packaging>
  <parent>
    <groupId>org.springframework.boot</groupId>
    <artifactId>spring-boot-starter-parent</artifactId>
    <version>4.2.0</version>
    <relativePath/>
  </parent>

  <modules>
    <module>client</module>
    <module>spring</module>
  </modules>

  <properties>
    <maven.compiler.failOnWarning>true</maven.compiler.failOnWarning>
  </properties>

  <build>
    <plugins>
      <plugin>
        <groupId>com.diffplug.spotless</groupId>
        <artifactId>spotless-maven-plugin</artifactId>
        <version>3.11.0</version>
        <configuration>
          <java><googleJavaFormat><version>1.28.0</version></googleJavaFormat></java>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <configuration>
          <compilerArgs><arg>-Xlint:all,-classfile,-processing</arg></compilerArgs>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
